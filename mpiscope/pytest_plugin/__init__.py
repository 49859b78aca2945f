"""`pytest --mpiscope`: the plugin in each rank, and the server that judges the tests."""
