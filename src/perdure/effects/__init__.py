"""Effects: doing something to the outside world once. Private but for what `perdure` exports."""
