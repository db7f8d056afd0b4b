module Stone = struct
  let[@inline never] spin' n =
    let x = ref n in
    for i = n downto 1 do
      x := (!x * !x) + i
    done;
    !x
end

let[@inline never] ( >>= ) n f = f n + 1
let () = List.iter (fun n -> ignore (Sys.opaque_identity (n >>= Stone.spin'))) [ 300_000_000; 1 ]
