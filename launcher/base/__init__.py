"""What every other package stands on: errors, files, limits, signals and libraries."""
