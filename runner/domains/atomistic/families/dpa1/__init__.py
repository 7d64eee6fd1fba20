"""DeePMD-kit's DPA-1, also called se_atten and se_atten_v2."""
