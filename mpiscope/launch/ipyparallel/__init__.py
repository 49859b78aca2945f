"""Starting and watching the engines of an ipyparallel cluster."""
