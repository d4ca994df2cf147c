"""An audit for its readers: the terminal, JSON, CSV and the page."""
