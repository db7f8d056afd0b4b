# Has threads wait in different places, says "ready", and waits for its input to end.
def in_queue = Queue.new.pop
def in_fiber = Fiber.new { sleep }.resume
def descend(depth) = depth.zero? ? sleep : descend(depth - 1)
def descend_through_c(depth) = depth.zero? ? sleep : [1].each_index { descend_through_c(depth - 1) }

def start(name, &work)
  thread = Thread.new(&work)
  thread.name = name
  Thread.pass until thread.stop?
end

start("queue") { in_queue }
start("fiber") { in_fiber }
start("deep") { descend(5000) }
start("through_c") { descend_through_c(10) }
warn "ready"
$stdin.read
