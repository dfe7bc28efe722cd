"""Turn a Lightning project's config into the launcher's settings, without importing Lightning."""
