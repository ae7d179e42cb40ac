"""The one way in: data as users hold it becomes checked arrays, for measures and models alike."""
