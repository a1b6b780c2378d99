"""What a run writes: result files, clips, and the journal that it resumes from."""
