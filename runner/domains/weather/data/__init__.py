"""Reading files into samples: grids, stations, time axes, masks and statistics."""
