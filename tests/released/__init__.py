"""What released versions wrote, in a folder named for each commit. No later change may edit those folders."""
