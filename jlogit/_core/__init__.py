"""What every layer needs: records, array back ends, checks of arguments, status and devices."""
