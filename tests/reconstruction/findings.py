def get_finding_codes(result):
    return [finding.code for finding in result.findings]
