"""The data types that cross between layers. Those that users see are exported by `perdure`."""
