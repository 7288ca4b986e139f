"""Authentication: keys, sign-in links, and the `Caller` that each request is made by."""
