"""The forms of `mpiscope run`: around one launch, around a job script, and inside a launcher."""
