"""DPA-4, as an adapter over the installed DeePMD-kit."""
