"""DeePMD-kit's DPA-3, which passes messages along edges and angles."""
