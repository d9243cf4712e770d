"""What users declare about deployments, samples and taxa, and what each label stands for."""
