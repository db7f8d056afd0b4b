package body Mill is
   function Spin (X : Word) return Word
     with Import, Convention => C, External_Name => "stone__spin";

   function "-" (X : Word) return Word is
   begin
      return Spin (X) + 1;
   end "-";

   procedure Turn (X : in out Word) is
      procedure Step is
      begin
         X := -X;
      end Step;
   begin
      Step;
   end Turn;
end Mill;
