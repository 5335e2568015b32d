"""Tables of measured positions, as spreadsheets and drone tools save them."""
