"""Where deferred calls wait, and how they are replayed."""
