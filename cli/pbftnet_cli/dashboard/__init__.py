"""A read-only page that shows a committee and its tasks. `server.serve_dashboard` serves it."""
