"""What goes on a report's page: results as the plain text and images that its template lays out."""
