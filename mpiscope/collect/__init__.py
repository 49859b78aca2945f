"""From the ranks' segments to the recording: relay, hub and the messages between them."""
