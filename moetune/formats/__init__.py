"""moetune's own files: tables as JSON and CSV, sweeps and recorded routing."""
