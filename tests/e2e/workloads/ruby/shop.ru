# A Rack application. Each response says how much CPU time its method took.
require "erb"
require "json"

class Shop
  ITEMS = Array.new(1000) { { id: _1, name: "item <#{_1}>" } }
  PAGE = ERB.new("<% ITEMS.each do |item| %><li><%= ERB::Util.h(item[:name]) %></li><% end %>")

  def page = PAGE.result(binding)
  def api = JSON.parse(JSON.generate(ITEMS))
  def search = ITEMS.sort_by { _1[:name].reverse }.grep_v(nil)

  def call(env)
    start = Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID)
    public_send(env["PATH_INFO"][/page|api|search/])
    [200, {}, [(Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID) - start).to_s]]
  end
end

run Shop.new
