"""One file for each family of models. Each turns the family's config.json into a `ModelSpec`."""
