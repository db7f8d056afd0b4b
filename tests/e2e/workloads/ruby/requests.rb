# Forks, and then both processes serve each request in a new thread that is named after its method.
def burn
  deadline = Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID) + 0.002
  nil while Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID) < deadline
end

def parent_get = burn
def parent_put = burn
def child_get = burn
def child_put = burn

def serve(name)
  File.write("/proc/thread-self/comm", name)
  send(name)
  File.write("/proc/thread-self/comm", "done")
end

role = fork ? "parent" : "child"
25.times { %w[get put].map { |verb| Thread.new { serve("#{role}_#{verb}") } }.each(&:join) }
Process.waitall
