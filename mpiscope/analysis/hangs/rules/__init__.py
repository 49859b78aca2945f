"""One module for each kind of hang. `causes.HANGS` lists them."""
