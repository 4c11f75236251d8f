"""Text in and out, placement, and the journal that lets a request outlive its nodes."""
