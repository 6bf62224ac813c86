"""From a model's config.json to the layer that one rank runs."""
