"""Where images come from: published sets, folders and manifests, with their splits."""
