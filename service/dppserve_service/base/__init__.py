"""What every other folder may use: settings, errors, keys, metrics and the state of a request."""
