"""DARTS, P-DARTS, XNAS and ECoProNAS, as four configurations of one supernet search."""
