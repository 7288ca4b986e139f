"""Who is asking: keys, sign-in links, and the `Caller` that they become."""
