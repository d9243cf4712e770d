"""Human review: labels and their import, random audits, and the services behind the console's pages."""
