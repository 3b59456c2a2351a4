"""Resources, the API client, the controller, egressctl and the lab."""
