"""`report.html`: one party's view of a run, for a reader who did not run it.

The page is made from the job, the roster, this party's report and the files that its task gave it,
so it holds nothing that the party may not see. It shows no share and no single row.
"""
