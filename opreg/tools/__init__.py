"""What lets people see and steer the dispatch. Each acts when a plan is made, so other calls pay nothing."""
