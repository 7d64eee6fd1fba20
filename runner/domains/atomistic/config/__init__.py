"""The options that several folders share, and the reader of DeePMD-kit's inputs. Imports no torch."""
