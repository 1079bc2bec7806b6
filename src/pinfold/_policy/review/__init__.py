"""What a reviewer wants to know of a policy: its risky grants, and how it differs from another."""
