"""From a job and a fabric to a plan. It is all pure, so a laptop can plan a job of any size."""
