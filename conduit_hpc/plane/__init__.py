"""The running job: clients, owners, and the rounds that join them."""
