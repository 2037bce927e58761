"""The calls of learning. Nodes make those of `Rounds` to a controller, which never calls them."""

from fogorch.learning import messages as m
from fogorch.learning import reports
from fogorch.learning.profiles import Measured
from fogorch.rpc.calls import OVERSEERS, READERS, Call
from fogorch.rpc.messages import News, Nothing, Query

READ_CANDIDACY = Call("Peer", "Canvass", Nothing, m.Candidacy)
LEAD = Call("Peer", "Lead", m.LeadRequest, Nothing)
TRAIN = Call("Peer", "Teach", m.TrainRequest, Nothing)
SEND_UPDATE = Call("Peer", "Contribute", m.Update, Nothing)
EVALUATE = Call("Peer", "Judge", m.EvaluateRequest, m.Verdicts)
END_ROUND = Call("Peer", "Conclude", m.ZoneRound, Nothing)
READ_LEARNER = Call("Peer", "ReadLearner", Nothing, reports.LearnerInfo)
READ_PROFILES = Call("Peer", "ReadProfiles", Query, Measured)

LIST_LEARNERS = Call("Control", "ListLearners", Nothing, reports.LearnerReport, OVERSEERS)
ADVISE = Call("Control", "Advise", Query, reports.AdviceReport, READERS)

CHECK_IN = Call("Rounds", "Attend", m.CheckIn, m.RoundStatus)
REPORT = Call("Rounds", "Report", m.Update, m.RoundStatus)
SEND_VERDICTS = Call("Rounds", "Vote", m.Verdicts, m.RoundStatus)
SEND_REVOCATIONS = Call("Rounds", "Warn", News, Nothing)

LIST_RELEASES = Call("Releases", "ListReleases", Nothing, reports.ReleaseReport, OVERSEERS)
CHOOSE = Call("Releases", "Choose", reports.Choice, reports.ReleaseReport)
