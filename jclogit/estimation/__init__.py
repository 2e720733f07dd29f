"""From a study to estimates."""
