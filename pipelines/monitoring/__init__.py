"""The service behind `watch`: sources, scheduling, durable state, delivery and the review page."""
