"""The processes that carry data from the ranks' segments to the recording."""
