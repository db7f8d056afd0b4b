with Mill;

procedure Prog is
   X : Mill.Word := 300_000_000;
begin
   Mill.Turn (X);
end Prog;
