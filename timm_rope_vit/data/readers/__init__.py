"""Each reader knows one convention. `source.py` joins what they say into rows."""
