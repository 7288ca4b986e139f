from conversations.providers import Endpoint, endpoint_add

# The model `example/NAME`, with EXAMPLE_API_KEY. EXAMPLE_BASE_URL replaces the address.
endpoint_add(Endpoint("example", "https://models.example.com/v1"))
