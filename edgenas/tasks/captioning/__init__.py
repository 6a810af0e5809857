"""Captioning: an LSTM with attention, after Show, Attend and Tell (Xu et al., 2015)."""
