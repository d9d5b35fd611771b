"""Where rows can live, besides one dense array on one device. Only `Rows` and the input checks look in here."""
