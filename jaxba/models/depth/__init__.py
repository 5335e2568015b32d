"""Points held as inverse depths in a host frame, as in DROID-SLAM and DPVO."""
