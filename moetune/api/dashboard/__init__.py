"""The page at /, and the views that it draws. The page's own files are in `static`."""

from moetune.api.dashboard.routes import PageFiles, dashboard_routes

__all__ = ["PageFiles", "dashboard_routes"]
