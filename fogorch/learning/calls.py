"""The calls of learning. Nodes make those of `Rounds` to a controller, which never calls them."""

from fogorch.learning import messages as m
from fogorch.learning import reports
from fogorch.learning.profiles import Measured
from fogorch.rpc.calls import OVERSEERS, READERS, Call
from fogorch.rpc.messages import News, Nothing, Query

READ_CANDIDACY = Call("Peer", "Canvass", Nothing, m.Candidacy)
LEAD = Call("Peer", "Lead", m.Brief, Nothing)
TEACH = Call("Peer", "Teach", m.TrainRequest, Nothing)
CONTRIBUTE = Call("Peer", "Contribute", m.Update, Nothing)
JUDGE = Call("Peer", "Judge", m.Trial, m.Verdicts)
CONCLUDE = Call("Peer", "Conclude", m.ZoneRound, Nothing)
READ_LEARNER = Call("Peer", "ReadLearner", Nothing, reports.LearnerInfo)
READ_PROFILES = Call("Peer", "ReadProfiles", Query, Measured)

LIST_LEARNERS = Call("Control", "ListLearners", Nothing, reports.LearnerReport, OVERSEERS)
ADVISE = Call("Control", "Advise", Query, reports.AdviceReport, READERS)

ATTEND = Call("Rounds", "Attend", m.CheckIn, m.Briefing)
REPORT = Call("Rounds", "Report", m.Update, m.Briefing)
VOTE = Call("Rounds", "Vote", m.Verdicts, m.Briefing)
WARN = Call("Rounds", "Warn", News, Nothing)

LIST_RELEASES = Call("Releases", "ListReleases", Nothing, reports.ReleaseReport, OVERSEERS)
CHOOSE = Call("Releases", "Choose", reports.Choice, reports.ReleaseReport)
